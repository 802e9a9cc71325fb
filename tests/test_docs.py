"""The docs: what they tell people to paste, their links, and what they must list."""

import argparse
import json
import re

from typer.testing import CliRunner

from hotseat_engine.config.options import add_flags
from hotseat_operator.api.codegen import reference
from hotseat_operator.cli.main import app
from tests.processes import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "e2e" / "README.md"]


def test_the_manifests_for_people_who_come_from_vllm_are_valid():
    (manifests,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / "from-vllm.md").read_text(), re.DOTALL)
    result = CliRunner().invoke(app, ["validate", "-f", "-", "-o", "json"], manifests)
    assert [each["metadata"]["name"] for each in json.loads(result.stdout)["items"]] == ["coder", "writer"]


def test_the_reference_is_current_and_has_fields_and_values():
    page = reference.page(ROOT)
    assert (ROOT / reference.PAGE).read_text() == page, "run make generate"
    assert '| `spec.sharing.maxWait` | string | `"5s"` | The target for' in page
    assert "| `operator.replicas` | `2` | One leads, and the others stand by. |" in page


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    pages = [page.relative_to(ROOT) for page in ROOT.glob("docs/**/*.md")]
    assert [page for page in pages if f"({page}) |" not in readme] == []


def test_every_file_and_function_in_the_guide_to_the_code_exists():
    guide = (ROOT / "docs" / "internals" / "code-guide.md").read_text()
    steps = re.findall(r"^\| \d+ \| \[[^]]*\]\(([^)]*)\) \|(.*)", guide, re.MULTILINE)
    assert len(steps) > 30
    missing = [
        f"{path}: {name}"
        for path, text in steps
        for quoted in re.findall(r"`([\w.]+)`", text)
        for name in quoted.split(".")
        if not re.search(rf"\b{name}\b", (ROOT / "docs" / "internals" / path).read_text())
    ]
    assert missing == []


def test_every_flag_of_the_engine_is_on_its_page():
    parser = argparse.ArgumentParser(add_help=False)
    add_flags(parser)
    documented = re.findall(r"--(?:no-)?([a-z-]+)", (ROOT / "docs" / "reference" / "commands.md").read_text())
    assert set(re.findall(r"\[--([a-z-]+)", parser.format_usage())) - set(documented) == set()
