from headrace.pipeline import Engine


async def test_a_result_equals_the_embedded_one(client, model):
    async with Engine.open(model, kv_cache_tokens=4096) as e:
        o = {"seed": 1, "max_new_tokens": 5, "request_id": "a", "top_logprobs": 2, "prompt_logprobs": True}
        assert await e.generate("hi", **o) == await client.generate("hi", **o)
        async with client.stream("hi", **o) as s:
            assert [u async for u in s]
