"""Rewrites the tables in docs/patches.md and patches/README.md from the records, the diffs and the pinned sets."""

import re
from pathlib import Path

from quantshard.patching import registry, requirements
from quantshard.patching.libraries import TRAINERS
from tools import diffs

ROOT = Path(__file__).parents[1]


def pinned_sets() -> list[dict[str, str]]:
    """The pinned versions of each tox environment, with its name under `name`. The current set is the last."""

    def pins(path: Path) -> dict[str, str]:
        return dict(re.findall(r"^(\w+)==(\S+)", path.read_text(), flags=re.MULTILINE), name=path.stem)

    base = pins(ROOT / "requirements/base.txt")
    sets = [base | pins(path) for kind in ("torch", "tf") for path in sorted(ROOT.glob(f"requirements/{kind}*.txt"))]
    return [each for each in sets if requirements.satisfied(f"torch>={requirements.OLDEST['torch']}", each)]


def markdown_table(rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])


def fill(page: str, name: str, content: str) -> str:
    """Replace what stands between `<!-- name -->` and the next `<!-- end -->`."""
    return re.sub(rf"(<!-- {name} -->\n).*?(<!-- end -->)", lambda m: f"{m[1]}{content}\n{m[2]}", page, flags=re.S)


def _link(reference: str) -> str:
    repository, number = reference.split("#")
    return f"[{reference.split('/')[1]}](https://github.com/{repository}/issues/{number})"


def _render_releases(page: str) -> str:
    """Fills in the tables of docs/patches.md."""
    sets = pinned_sets()
    rows = [["Patch", "Library", "Symptom", *(pins["name"] for pins in sets)]]
    of_trainers = [["Patch", "Trainer", "Symptom", "Needs"]]
    for patch in registry.all_patches().values():
        links = f" ({', '.join(map(_link, patch.links))})" if patch.links else ""
        row = [f"`{patch.id}`", patch.library, patch.symptom + links]
        if patch.library in TRAINERS:
            needs = patch.needs or [f"{patch.library}>={requirements.OLDEST[patch.library]}"]
            of_trainers.append([*row, ", ".join(f"`{each}`" for each in needs)])
        else:
            on = "opt-in" if patch.option else "applied"
            rows.append([*row, *((requirements.rule_out(patch, pins) or (on,))[0] for pins in sets)])
    libraries = [library for library in requirements.OLDEST if library not in TRAINERS]
    versions = [["Set", *libraries], ["Oldest accepted", *(requirements.OLDEST[each] for each in libraries)]]
    versions += [[pins["name"], *(pins[library] for library in libraries)] for pins in sets]
    page = fill(page, "trainers", markdown_table(of_trainers))
    return fill(fill(page, "patches", markdown_table(rows)), "sets", markdown_table(versions))


def _render_submissions(page: str) -> str:
    """Fills in the tables of patches/README.md."""
    patches = registry.all_patches()

    def report_and_symptom(patch_id: str) -> list[str]:
        return [", ".join(map(_link, patches[patch_id].links)) or "In the draft", patches[patch_id].symptom]

    rows = [["", "Project", "Change", "Size", "Depends on", "Upstream report", "What it cures"]]
    for number, diff in enumerate(diffs.in_submit_order(), 1):
        change, size = f"[`{diff.id}`]({diff}.md) ([diff]({diff}.patch))", "+{} -{}".format(*diff.size)
        depends = ", ".join(f"`{each}`" for each in diff.depends)
        rows.append([str(number), diff.project, change, size, depends, *report_and_symptom(diff.id)])
    proposals = [["Project", "Proposal", "Upstream report", "What it cures"]]
    proposals += sorted(
        [patch.proposed_to, f"[`{patch.id}`](proposals/{patch.id}.md)", *report_and_symptom(patch.id)]
        for patch in patches.values()
        if patch.proposed_to
    )
    return fill(fill(page, "diffs", markdown_table(rows)), "proposals", markdown_table(proposals))


PAGES = {ROOT / "docs/patches.md": _render_releases, ROOT / "patches/README.md": _render_submissions}

if __name__ == "__main__":
    for path, render in PAGES.items():
        path.write_text(render(path.read_text()))
