"""Whatever goes wrong with a row fails its own request, and no other."""

import asyncio

import pytest
import torch

from headrace.pipeline import Engine, RequestFailed
from headrace.stages.requests.detokenizer import IncrementalDetokenizer
from support.checkpoints import byte_tokenizer, random_tokens
from support.processors import AtPosition, Scripts, raising
from support.sameness import Call, until_idle

BYSTANDER = Call(random_tokens(20), seed=0, max_new_tokens=30, ignore_eos=True, repetition_penalty=1.2)


def broken(method):
    processor = AtPosition(0, lambda logits: None)
    setattr(processor, method, raising(KeyError(method)))
    return processor


async def failure_beside_a_bystander(engine, **options):
    alone = await BYSTANDER.on(engine)
    failing = engine.generate(BYSTANDER.prompt, max_new_tokens=9, ignore_eos=True, **options)
    error, to_device_of = await asyncio.gather(failing, BYSTANDER.on(engine), return_exceptions=True)
    assert isinstance(error, RequestFailed)
    assert to_device_of.sequences == alone.sequences
    await until_idle(engine)
    return error


@pytest.mark.parametrize(
    ("processor", "message"),
    [
        (broken("start"), "KeyError('start')"),
        (broken("apply"), "KeyError('apply')"),
        (broken("advance"), "KeyError('advance')"),
        (AtPosition(8, raising(ValueError("last"))), "ValueError('last')"),
        (AtPosition(3, raising(SystemExit(1))), "SystemExit(1)"),
        (AtPosition(3, raising(asyncio.CancelledError())), "CancelledError()"),
        (AtPosition(0, lambda logits: logits.fill_(-torch.inf)), "all are masked"),
        (AtPosition(3, lambda logits: logits.fill_(-torch.inf)), "all are masked"),
        (AtPosition(3, lambda logits: logits * torch.nan), "not finite"),
        (AtPosition(3, lambda logits: logits.argmax(-1, keepdim=True)), "shape"),
        (AtPosition(3, lambda logits: logits.tolist()), "returned a list"),
    ],
)
async def test_a_faulty_processor_fails_only_its_request(engine, processor, message):
    for options in ({"temperature": 0}, {"num_return_sequences": 3}):
        error = await failure_beside_a_bystander(engine, logits_processors=[processor], **options)
        assert message in str(error)


async def test_tokens_before_the_failure_arrive_and_the_error_keeps_its_cause(engine):
    cause, tokens = ValueError(), []

    async def read():
        processors = [AtPosition(4, raising(cause))]
        async with engine.stream([1], ignore_eos=True, logits_processors=processors) as updates:
            async for update in updates:
                tokens.extend(update.token_ids)

    with pytest.raises(RequestFailed) as failure:
        await read()
    assert failure.value.__cause__ is cause
    assert len(tokens) == 4


async def test_text_that_cannot_be_decoded_fails_only_its_request(engine, monkeypatch):
    add = IncrementalDetokenizer.add
    unused = min(set(range(256)) - set((await BYSTANDER.on(engine)).sequences[0].token_ids))

    def add_or_raise(self, token, **options):
        if token == unused:
            raise ValueError("undecodable")
        return add(self, token, **options)

    monkeypatch.setattr(IncrementalDetokenizer, "add", add_or_raise)
    assert "undecodable" in str(await failure_beside_a_bystander(engine, logit_bias={unused: 100}))


@pytest.mark.parametrize("steps_in_flight", [1, 2])
async def test_a_processor_that_raises_past_a_stop_string_fails_nothing(tiny, steps_in_flight):
    scripts = Scripts(*byte_tokenizer()(["no.", "yes, gladly."]).input_ids)
    async with Engine.open(tiny, kv_cache_tokens=1024, steps_in_flight=steps_in_flight) as engine:
        result = await engine.generate(
            [1], seed=0, num_return_sequences=8, max_new_tokens=20, stop=".", logits_processors=[scripts]
        )
    assert {sequence.text for sequence in result.sequences} == {"no", "yes, gladly"}
