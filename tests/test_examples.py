import runpy
from pathlib import Path

RECOMMEND = Path(__file__).parent.parent / "examples/recommend.py"


async def test_recommend_ranks_twenty_products_that_the_shopper_lacks(tiny, capsys):
    await runpy.run_path(str(RECOMMEND))["main"](["--model", str(tiny), "C01", "K02"])
    rows = [line.split(maxsplit=3) for line in capsys.readouterr().out.splitlines()]
    products = set(RECOMMEND.with_name("products.csv").read_text().splitlines())
    assert len({f"{id},{title}" for _, id, _, title in rows if id not in ("C01", "K02")} & products) == 20
    scores = [float(row[2]) for row in rows]
    assert scores == sorted(scores, reverse=True)
