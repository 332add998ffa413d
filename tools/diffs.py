"""The diffs in patches/<project>/: what their headers say, and the order in which to submit them."""

import email
import email.policy
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

PATCHES = Path(__file__).parents[1] / "patches"
SOURCE_ROOTS = {
    "bitsandbytes": "bitsandbytes",
    "deepspeed": "deepspeed",
    "transformers": "src/transformers",
    "accelerate": "src/accelerate",
    "peft": "src/peft",
    "torch": "torch",
}


@dataclass(frozen=True)
class Diff:
    """The diff that makes the patch `id` in `project`."""

    project: str
    id: str

    def __str__(self) -> str:
        return f"{self.project}/{self.id}"

    @property
    def path(self) -> Path:
        return PATCHES / f"{self}.patch"

    @property
    def message(self) -> str:
        """The commit message."""
        header, body = self.path.read_text().split("\n\n", 1)
        subject = str(email.message_from_string(header, policy=email.policy.default)["Subject"])
        return subject.removeprefix("[PATCH] ") + "\n\n" + body.split("\n---\n")[0]

    @property
    def depends(self) -> list["Diff"]:
        """The diffs that its `Depends:` lines name."""
        lines = re.findall(r"^Depends: (.*)$", self.message, flags=re.MULTILINE)
        return [Diff(*name.split("/")) for line in lines for name in line.split(", ")]

    @property
    def files(self) -> dict[str, str]:
        """The hunks of each file."""
        parts = re.split(r"^diff --git a/\S+ b/(\S+)\n(?s:.*?)^\+\+\+ .*\n", self.path.read_text(), flags=re.MULTILINE)
        return dict(zip(parts[1::2], parts[2::2], strict=True))

    @property
    def own_tests(self) -> list[str]:
        """The test files that it adds or changes."""
        return [name for name in self.files if re.fullmatch(r"tests?/(\w+/)*test_\w+\.py", name)]

    @property
    def size(self) -> tuple[int, int]:
        """How many lines it adds to the library and how many it removes, without its tests."""
        source = "".join(hunks for name, hunks in self.files.items() if name.startswith(SOURCE_ROOTS[self.project]))
        signs = [line[:1] for line in source.splitlines()]
        return signs.count("+"), signs.count("-")


def every_diff() -> list[Diff]:
    return [Diff(path.parent.name, path.stem) for path in sorted(PATCHES.glob("*/*.patch"))]


def with_dependencies(diffs: Iterable[Diff]) -> list[Diff]:
    """These diffs and all that they depend on, each after its dependencies."""
    return [*dict.fromkeys(each for diff in diffs for each in (*with_dependencies(diff.depends), diff))]


def in_submit_order() -> list[Diff]:
    """All diffs, smallest first. A diff's size includes its dependencies, which a reviewer must read too."""
    return sorted(every_diff(), key=lambda diff: sum(sum(each.size) for each in with_dependencies([diff])))


def of_project(project: str) -> list[Diff]:
    """One project's diffs in submit order, without their dependencies in other projects."""
    return [diff for diff in in_submit_order() if diff.project == project]


def named(names: Iterable[str]) -> list[Diff]:
    """The diffs that `project` or `project/id` names, with their dependencies."""
    diffs, wanted = in_submit_order(), set(names)
    if unknown := wanted - {*SOURCE_ROOTS, *map(str, diffs)}:
        raise SystemExit(f"{min(unknown)} is neither a project nor a diff")
    return with_dependencies(diff for diff in diffs if wanted & {diff.project, str(diff)})
