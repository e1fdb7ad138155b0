"""Time and peak memory of `load_task`, at two sizes: `python -m benchmarks.reading`.

Each file is read in a process of its own. Memory is the peak over that of the imports.
"""

import csv
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import openpyxl

SIZES = (100_000, 1_000_000)
READ = """if True:
    import re, sys, time, numpy, openpyxl, site_interp as si
    def peak():
        return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1000
    load, before, start = si.load_task, peak(), time.perf_counter()
    task = load(sys.argv[1])
    assert len(task.train) + len(task.valid) + len(task.test) == int(sys.argv[2])
    print(f"{time.perf_counter() - start:.2f} s, {peak() - before:.0f} MB")"""


def write(path, size):
    rows = ((f"the input numbered {i}", f"answer {i}") for i in range(size))
    if path.suffix == ".xlsx":
        book = openpyxl.Workbook(write_only=True)
        sheet = book.create_sheet()
        for row in (("input", "output"), *rows):
            sheet.append(row)
        book.save(path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([("input", "output"), *rows])
    else:
        lines = [json.dumps({"input": x, "output": y}) for x, y in rows]
        path.write_text("\n".join(lines) if path.suffix == ".jsonl" else f"[{','.join(lines)}]")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for kind in ("csv", "json", "jsonl", "xlsx"):
            for size in SIZES:
                write(path := Path(folder, f"task.{kind}"), size)
                found = subprocess.check_output([sys.executable, "-c", READ, path, str(size)])
                print(f"{kind}, {size:,} rows: {found.decode()}", end="", flush=True)
