"""Reads the file that `trace=` writes."""

import json
from collections import defaultdict


def lanes_of(text):
    """Each lane's spans, in the order of the lanes."""
    events = json.loads(text)
    names = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    spans = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            spans[event["tid"]].append(event)
    return {name: spans[lane] for lane, name in names.items()}


def end(span):
    return span["ts"] + span["dur"]
