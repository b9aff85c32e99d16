import re
import tomllib

import pytest
import tomli_w
from tiny import ROOT

from image_transformer import Config, UserError, read_config
from image_transformer.settings import declared_by, parse_override, settings_of, tables_of


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.widht=8", "Did you mean model.width"),
        ("data.widht=8", "Did you mean data.width"),
        ("batch_size=8", "Did you mean train.batch_size"),
        ("train.learning_rate=0.1", "Did you mean optimizer.learning_rate"),
        ("model=3", "no setting 'model'"),
        ("model.order=wavefornt", "Did you mean wavefront"),
        ("model.width=wide", "model.width must be a whole number"),
        ("model.layers=true", "model.layers must be a whole number"),
        ("model.layers=0", "model.layers must be at least 1"),
        ("model.dropout=1", "below 1"),
        ("train.minutes=inf", "finite"),
        ("model.key_value_heads=5", "multiple of model.key_value_heads"),
        ("model.distribution=categorical", "goes with"),
        ("model.width", "KEY=VALUE"),
    ],
)
def test_mistakes_are_named(override, message):
    with pytest.raises(UserError, match=message):
        read_config(overrides=dict([parse_override(override)]))


def test_an_order_that_would_leak_is_refused():
    with pytest.raises(UserError, match="read the future"):
        read_config(ROOT / "experiments/cifar10_paper.toml", {"model.order": "wavefront"})


def test_the_later_of_steps_and_minutes_wins():
    paper, fast = (ROOT / f"experiments/cifar10_{name}.toml" for name in ("paper", "fast"))
    assert read_config(paper, {"train.minutes": 2}).train.steps is None
    assert read_config(fast, {"train.steps": 7}).train.steps == 7
    with pytest.raises(UserError, match="not both"):
        read_config(overrides={"train.steps": 7, "train.minutes": 2})


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_written_config_reads_back_however_it_was_saved(tmp_path, encoding, newline):
    config = read_config(ROOT / "experiments/cifar10_paper.toml", {"data.source": 'C:\\données "1"'})
    (tmp_path / "saved.toml").write_text(tomli_w.dumps(tables_of(config)), encoding, newline=newline)
    assert read_config(tmp_path / "saved.toml") == config


def test_a_broken_file_is_named_with_the_line(tmp_path):
    (tmp_path / "broken.toml").write_text("[model]\nwidth = \n")
    with pytest.raises(UserError, match=r"broken\.toml.*line 2"):
        read_config(tmp_path / "broken.toml")


def test_the_manual_lists_every_setting_with_its_default():
    rows = re.findall(r"^\| `(\w+\.\w+)` \| (.+?) \|", (ROOT / "docs/configuration.md").read_text(), re.M)
    listed = {key: parse_override(f"{key}={text.strip('`')}")[1] if "`" in text else None for key, text in rows}
    owned = {
        f"{section}.{name}": setting.default
        for section, table in vars(Config()).items()
        for part in table.slots().values()
        for kind in part.kinds.values()
        if kind.__module__.startswith("image_transformer")
        for name, setting in declared_by(kind).items()
    }
    assert listed == owned | settings_of(Config())


def test_a_file_starts_from_a_shipped_base_or_from_one_beside_it(tmp_path):
    (tmp_path / "mine.toml").write_text('base = "cifar10_paper"\n[model]\nattention = "full"\n[train]\nminutes = 2')
    assert read_config(tmp_path / "mine.toml") == read_config(
        "cifar10_paper", {"model.attention": "full", "train.minutes": 2}
    )
    (tmp_path / "wide.toml").write_text("model.width = 96")
    (tmp_path / "deep.toml").write_text('base = "wide.toml"\nmodel.layers = 5')
    assert read_config(tmp_path / "deep.toml") == read_config(overrides={"model.width": 96, "model.layers": 5})
    for base, message in [
        ("deep.toml", "no base of its own"),
        ("bad.toml", "no base of"),
        ("cifar_fast", "cifar10_fast"),
    ]:
        (tmp_path / "bad.toml").write_text(f'base = "{base}"')
        with pytest.raises(UserError, match=message):
            read_config(tmp_path / "bad.toml")


def test_no_new_default_changes_the_papers_configs():
    pinned = tomllib.loads((ROOT / "tests/paper_configs.toml").read_text())
    names = [path.stem for path in (ROOT / "experiments").glob("*.toml") if "paper" in path.stem or "peer" in path.stem]
    assert {name: tables_of(read_config(name)) for name in names} == pinned


@pytest.mark.parametrize("text", ['["small_image", "class"]', "[class,small_image]", "class,small_image"])
def test_a_list_of_kinds_is_the_same_however_a_shell_passed_it(text):
    config = read_config(overrides=dict([parse_override(f"model.conditioning={text}")]))
    assert config.model.conditioning == ("class", "small_image")
