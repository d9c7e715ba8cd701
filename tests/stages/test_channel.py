"""The queue in front of a stage."""

import asyncio

import anyio
import pytest

from headrace.stages.channel import Channel


async def read(channel):
    return [message async for message in channel]


async def test_what_was_sent_before_the_close_is_read_in_order():
    channel = Channel(2)
    reader = asyncio.create_task(read(channel))
    await anyio.wait_all_tasks_blocked()
    channel.send(1)
    channel.send(2)
    assert channel.queued == 2
    channel.close()
    assert await reader == [1, 2]


async def test_closing_ends_a_reader_that_waits():
    channel = Channel(1)
    reader = asyncio.create_task(read(channel))
    await anyio.wait_all_tasks_blocked()
    channel.close()
    assert await reader == []


async def test_a_full_or_closed_channel_refuses_a_message():
    channel = Channel(1)
    channel.send(1)
    with pytest.raises(asyncio.QueueFull):
        channel.send(2)
    channel.close()
    with pytest.raises(anyio.ClosedResourceError):
        channel.send(3)
    assert await read(channel) == [1]
