"""What the fuzzers share. Their arguments are libFuzzer's; give a saved finding to repeat it."""

import sys
import tempfile
from pathlib import Path

import atheris


def fuzz(target, seeds, words=(), mutate=None):
    """The corpus and any finding stay in a new folder, whose name is printed."""
    folder = Path(tempfile.mkdtemp(prefix="cmtrace-fuzz-"))
    print(f"working in {folder}", file=sys.stderr)
    (corpus := folder / "corpus").mkdir()
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    options = ["-timeout=10", "-print_final_stats=1", f"-artifact_prefix={folder}/"]
    if words:
        spelt = ("".join(f"\\x{byte:02x}" for byte in word) for word in words)
        (folder / "words").write_text("".join(f'"{word}"\n' for word in spelt))
        options.append(f"-dict={folder}/words")
    repeats = any(not argument.startswith("-") for argument in sys.argv[1:])
    argv = [sys.argv[0], *options, *sys.argv[1:], *[str(corpus)] * (not repeats)]
    atheris.Setup(argv, target, **{"custom_mutator": mutate} if mutate else {})
    atheris.Fuzz()
