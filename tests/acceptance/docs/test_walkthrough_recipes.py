"""The recipes of docs/walkthrough.md parse, and fit the hardware that they name."""

import json

import pytest

import files
import product
import tiny

RECIPES = sorted(files.REPO.glob("examples/glm/*.yaml"))
CARDS = {"one-card": 1, "one-node": 8, "slurm": 32}

each_recipe = pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.stem)


def plan(recipe, config: dict, folder) -> dict:
    (cards,) = [count for suffix, count in CARDS.items() if recipe.stem.endswith(suffix)]
    (folder / "config.json").write_text(json.dumps(config))
    report = product.report(
        "plan", recipe, "--model", folder / "config.json", "--gpu h100 --host-memory 1TB --devices", cards
    )
    assert report["ranks"] == cards
    return report


def published_config(recipe) -> dict:
    """GLM-5.3-Flash's config is at hand only as a third party quantised it."""
    if recipe.name.startswith("glm-5.2"):
        return json.loads(files.published("configs/GLM-5.2-FP8.json").read_text())
    flash = json.loads(files.published("configs/GLM-5.3-Flash-MLX-4bit.json").read_text())
    flash.pop("quantization", None)
    return flash | dict(quantization_config=dict(quant_method="fp8", weight_block_size=[128, 128]))


def test_each_model_has_a_recipe_for_each_size():
    assert {recipe.stem for recipe in RECIPES} == {f"glm-{m}-{size}" for m in ("5.2", "5.3-flash") for size in CARDS}


@each_recipe
def test_recipe_parses_and_plans_on_a_tiny_model(tmp_path, recipe):
    config = tiny.read_config(files.TINY_GLM) | dict(n_routed_experts=32, max_position_embeddings=32768)
    assert plan(recipe, config, tmp_path)["fits"]


@each_recipe
def test_recipe_fits_its_cards_with_the_published_config(tmp_path, recipe):
    report = plan(recipe, published_config(recipe), tmp_path)
    assert report["fits"]
    assert report["weights_on_disk_bytes"] == 0
