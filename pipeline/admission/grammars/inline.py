"""Compiles a grammar in the engine's own process, where an overflowing stack would end the host too."""

from __future__ import annotations

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from .sandbox import as_lark, compile_lark

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# llguidance's own limits bound neither its depth nor its time, and both grow with the grammar's size.
MAX_CHARACTERS = 2**15
# Several times what the longest chain of that size takes. It is address space: only what is used is memory.
_STACK_BYTES = 2**28

_stack_size_lock = threading.Lock()  # The size of new stacks is a setting of the whole process.


def compile_inline(vocabulary: LLTokenizer, grammar: str, directives: str) -> LLMatcher:
    """Compiles on a thread with a very large stack. Raises `ValueError`, with the reason."""
    with ThreadPoolExecutor(1, thread_name_prefix="headrace-grammar") as executor:
        with _stack_size_lock:
            previous_size = threading.stack_size(_STACK_BYTES)
            try:
                compiled = executor.submit(lambda: compile_lark(vocabulary, as_lark(grammar, directives)))
            finally:
                threading.stack_size(previous_size)
        return compiled.result()
