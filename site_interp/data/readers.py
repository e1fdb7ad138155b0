"""Tasks from users' files."""

import json
from pathlib import Path
from typing import Any

from site_interp.data.task import SPLITS, Example, Task, to_examples
from site_interp.errors import TaskError


def read_task(path: Path, name: str | None = None, **options: Any) -> Task:
    """A JSON file of pairs, which is then split, or a folder with one such file a split."""
    if not path.is_dir():
        return Task.from_pairs(read_examples(path), name=name or path.stem, **options)
    missing = [f"{split}.json" for split in SPLITS if not (path / f"{split}.json").is_file()]
    if missing:
        raise TaskError(
            f"The folder {path} lacks {', '.join(missing)}. A task's folder holds train.json, "
            "valid.json and test.json."
        )
    train, valid, test = (read_examples(path / f"{split}.json") for split in SPLITS)
    return Task(name or path.resolve().name, train, valid, test, **options)


def read_examples(path: Path) -> tuple[Example, ...]:
    """A JSON list of {"input", "output"} records or of pairs. Values keep their spelling."""
    try:
        rows = json.loads(path.read_bytes(), parse_int=str, parse_float=str, parse_constant=str)
    except OSError as error:
        raise TaskError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise TaskError(f"{path} is not Unicode text; save it as JSON in UTF-8.") from error
    except json.JSONDecodeError as error:
        raise TaskError(
            f"{path} is not valid JSON: {error.msg} at line {error.lineno}, column {error.colno}."
        ) from error
    except RecursionError:
        raise TaskError(f"{path} is nested too deeply to be a list of pairs.") from None
    if not isinstance(rows, list):
        raise TaskError(f'{path} must hold a JSON list of {{"input": ..., "output": ...}} records.')
    return to_examples(map(_with_json_booleans, rows), str(path))


def _with_json_booleans(row: Any) -> Any:
    def spelled(value: Any) -> Any:
        return json.dumps(value) if isinstance(value, bool) else value

    if isinstance(row, dict):
        return {key: spelled(value) for key, value in row.items()}
    return [spelled(value) for value in row] if isinstance(row, list) else row
