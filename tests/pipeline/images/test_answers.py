"""Prompts with images against transformers, and against themselves with a warm cache."""

import pytest
import torch
from PIL import Image, ImageDraw
from transformers import Idefics3ForConditionalGeneration

from headrace.models.step.limits import BLOCK_TOKENS
from headrace.pipeline import Engine, InputEmbedding
from support.commands import run
from support.pictures import (
    IMAGE,
    SMOLVLM,
    TILE_TOKENS,
    ask,
    data_url,
    noise,
    reference_inputs,
    save_image_model,
    url_part,
)

GREEDY = {"temperature": 0, "max_new_tokens": 6}
USER = 262  # The token <user>.


def prompt_logprobs(logits, token_ids):
    return logits[0, :-1].log_softmax(-1).gather(1, token_ids[0, 1:, None])[:, 0].tolist()


def vectors(seed, rows=40):
    return torch.randn(rows, 72, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("family", ["Idefics3", "SmolVLM"])
async def test_every_position_equals_transformers(family, tmp_path):
    model = save_image_model(tmp_path, family)
    shapes = [[(50, 30)], [(7, 200)], [(1, 1)], [(500, 1)], [(64, 97), (96, 33)]]
    async with Engine.open(tmp_path, kv_cache_tokens=4096, max_step_tokens=50) as engine:
        assert engine.info.architecture == family.lower()
        for sizes in shapes:
            for detail in ("high", "low"):
                images = [noise(seed, size) for seed, size in enumerate(sizes)]
                parts = ["Look: ", *(url_part(data_url(image), detail=detail) for image in images), "\nWell?"]
                result = await engine.generate(ask(*parts), prompt_logprobs=True, max_new_tokens=1)
                messages = ask(parts[0], *images, parts[-1])
                tiled = detail == "high"
                inputs = reference_inputs(tmp_path, TILE_TOKENS, messages, images, do_image_splitting=tiled)
                with torch.no_grad():
                    expected = prompt_logprobs(model(**inputs).logits, inputs.input_ids)
                assert result.prompt_token_ids == inputs.input_ids[0].tolist()
                assert result.prompt_logprobs[1:] == pytest.approx(expected, abs=1e-4)


async def test_smolvlm_answers_as_in_transformers():
    """Untiled, since each tile takes seconds in float32. The tiny checkpoints cover tiling."""
    circle, bar = Image.new("RGB", (300, 300), "white"), Image.new("RGB", (100, 400), "white")
    ImageDraw.Draw(circle).ellipse((60, 60, 240, 240), "red")
    ImageDraw.Draw(bar).rectangle((20, 100, 80, 300), "blue")
    model = Idefics3ForConditionalGeneration.from_pretrained(SMOLVLM, dtype=torch.float32)
    settings = {"dtype": "float32", "kv_cache_tokens": 1024, "max_step_tokens": 64, "max_step_rows": 2}
    question = "What colour is the shape?"
    async with Engine.open(SMOLVLM, **settings) as engine:
        for image, colour in [(circle, "red"), (bar, "blue")]:
            result = await engine.generate(ask(url_part(data_url(image), detail="low"), question), **GREEDY)
            inputs = reference_inputs(SMOLVLM, 64, ask(image, question), [image], do_image_splitting=False)
            expected = model.generate(**inputs, do_sample=False, max_new_tokens=6)[0].tolist()
            assert result.prompt_token_ids + result.sequences[0].token_ids == expected
            assert colour in result.sequences[0].text.lower()


@pytest.mark.parametrize("image_first", [True, False])
async def test_an_image_and_vectors_equal_transformers(viewer, seeing, image_first):
    image, own = noise(), vectors(0)
    order = 1 if image_first else -1
    result = await viewer.generate(
        ask(*[image, "<user>"][::order]),
        input_embeddings=[InputEmbedding(placeholder="<user>", vectors=own)],
        prompt_logprobs=True,
        max_new_tokens=1,
    )
    inputs = reference_inputs(seeing, TILE_TOKENS, ask(*[image, "<user>" * len(own)][::order]), [image])
    model = Idefics3ForConditionalGeneration.from_pretrained(seeing)
    with torch.no_grad():
        embedded = model.get_input_embeddings()(inputs.input_ids)
        embedded[inputs.input_ids == USER] = own
        logits = model(inputs_embeds=embedded, pixel_values=inputs.pixel_values).logits
    assert result.prompt_logprobs[1:] == pytest.approx(prompt_logprobs(logits, inputs.input_ids), abs=1e-4)


@pytest.mark.parametrize("image_first", [True, False])
async def test_reuse_ends_at_the_first_difference_and_changes_nothing(viewer, image_first):
    async def answer(before="a", image=None, between="b", own=None, after="c", **options):
        one, other = [image or noise(), "<user>"][:: 1 if image_first else -1]
        prompt = ask("x" * 40 + before, one, "y" * 40 + between, other, "z" * 40 + after)
        span = InputEmbedding(placeholder="<user>", vectors=vectors(0) if own is None else own)
        return await viewer.generate(prompt, input_embeddings=[span], **GREEDY, **options)

    token_ids = (await answer()).prompt_token_ids
    image_rows = [position for position, token in enumerate(token_ids) if token == IMAGE]
    own_start = token_ids.index(USER)
    # Resizing spreads a changed corner only to its own tile, the last of the six, and the overview.
    corner = noise()
    corner.putpixel((49, 29), (0, 0, 0))
    tail = torch.cat([vectors(0)[:35], vectors(3, rows=5)])
    changes = [
        ({"before": "A"}, None),
        ({"image": noise(1)}, image_rows[0]),
        ({"image": corner}, image_rows[5 * TILE_TOKENS]),
        ({"between": "B"}, None),
        ({"own": vectors(4)}, own_start),
        ({"own": tail}, own_start + 35),
        ({"after": "C"}, None),
    ]
    for change, difference in changes:
        warm, cold = await answer(**change), await answer(**change, reuse_cache=False)
        pairs = enumerate(zip(token_ids, warm.prompt_token_ids, strict=True))
        difference = difference or next(position for position, (old, new) in pairs if old != new)
        assert warm.usage.cached_tokens == difference - difference % BLOCK_TOKENS
        assert (warm.sequences, cold.usage.cached_tokens) == (cold.sequences, 0)


async def test_positions_count_an_image_as_one_token(viewer):
    prompt, own = ask(noise(), "<user>"), vectors(0, rows=1)
    places = [{"position": (await viewer.tokenize(prompt)).index(USER)}, {"placeholder": "<user>"}]
    spans = [InputEmbedding(**place, vectors=own) for place in places]
    one, other = [await viewer.generate(prompt, input_embeddings=[span], **GREEDY) for span in spans]
    assert one.sequences == other.sequences != (await viewer.generate(prompt, **GREEDY)).sequences


async def test_text_parts_equal_their_text(engine, viewer):
    for each in (engine, viewer):
        whole = await each.tokenize([{"role": "user", "content": "One, two"}])
        assert await each.tokenize(ask("One, ", "two")) == whole
        assert "One, two" in await each.detokenize(whole)


async def test_generate_takes_image_files(viewer, seeing, tmp_path):
    flags = ["--model", seeing, "--temperature", 0, "--max-new-tokens", 6, "--kv-cache-tokens", 1024]
    for seed in (0, 1):
        noise(seed).save(tmp_path / f"{seed}.png")
        flags += ["--image", tmp_path / f"{seed}.png"]
    done = run("generate", "Which?", *flags)
    result = await viewer.generate(ask(noise(0), noise(1), "Which?"), **GREEDY)
    assert (done.returncode, done.stdout) == (0, result.sequences[0].text + "\n")
    assert f"prompt: {result.usage.prompt_tokens} tokens" in done.stderr
