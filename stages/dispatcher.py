"""The fifth stage waits for a step's output, has each head deliver its part, and settles the step."""

from .messages import Sampled, Settled


class Dispatcher:
    async def __call__(self, sampled: Sampled) -> Settled:
        await sampled.downloaded.wait()
        outcomes = [outcome for head in sampled.plan.heads for outcome in head.deliver(sampled.output)]
        return Settled(sampled.plan.number, tuple(outcomes))
