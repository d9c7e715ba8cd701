"""Recommends products for a shopper's history: a beam search that can only spell out real products.

    python examples/recommend.py C01 C02 C06
    python examples/recommend.py --products mine.csv --model my-recommender 00123 00456

The product list is a CSV file with the columns id and title.
"""

import argparse
import asyncio
import csv
from pathlib import Path

from headrace.pipeline import Engine, HeadraceError


def prompt_for(titles: list[str]) -> list[dict[str, str]]:
    """The answer is an item. For a model that is trained to recommend, put its own format here."""
    bought = f"I bought: {', '.join(titles)}. " if titles else ""
    question = "Name one related product that I should buy next. Answer with only its name."
    return [{"role": "user", "content": bought + question}]


async def recommend(
    engine: Engine, titles: dict[str, str], history: list[str], top: int
) -> list[tuple[str, float]]:
    """Product ids, the best first, each with the log-probability that the history adds to it."""
    found = await engine.generate(
        prompt_for([titles[product] for product in history]),
        catalog="products",
        exclude_items=history,
        num_beams=3 * top,
        num_return_sequences=3 * top,
    )
    candidates = [(item, beam.score) for beam in found.sequences for item in beam.items]

    # A general model favours common phrases for any shopper. So score the candidates again without the
    # history, and rank by the difference. A trained recommender's own scores need no such correction.
    anybody = await engine.generate(
        prompt_for([]),
        catalog=[item.token_ids for item, _ in candidates],
        num_beams=3 * top,
        num_return_sequences=3 * top,
    )
    usual = {tuple(item.token_ids): beam.score for beam in anybody.sequences for item in beam.items}
    gains = [
        (product, score - usual[tuple(item.token_ids)])
        for item, score in candidates
        for product in item.ids  # Products that share a title are one item.
        if product not in history
    ]
    return sorted(gains, key=lambda gain: -gain[1])[:top]


async def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("history", nargs="+", help="the ids of what the shopper has bought, the oldest first")
    parser.add_argument("--products", type=Path, default=Path(__file__).with_name("products.csv"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--top", type=int, default=20)
    options = parser.parse_args(arguments)

    with options.products.open(encoding="utf-8-sig", newline="") as file:
        rows = csv.DictReader(file)
        if not {"id", "title"} <= set(rows.fieldnames or ()):
            parser.error(f"{options.products} has to begin with a header that has id and title, and commas")
        titles = {row["id"]: row["title"] for row in rows}
    if unknown := [product for product in options.history if product not in titles]:
        parser.error(f"{options.products} has no product {unknown[0]!r}")

    async with Engine.open(options.model) as engine:
        await engine.set_catalog("products", list(titles.values()), ids=list(titles))
        ranking = await recommend(engine, titles, options.history, options.top)
    for rank, (product, score) in enumerate(ranking, 1):
        print(f"{rank:2}  {product}  {score:6.2f}  {titles[product]}")


if __name__ == "__main__":
    try:
        asyncio.run(main())
    except (HeadraceError, OSError) as error:
        raise SystemExit(f"error: {error}") from None
