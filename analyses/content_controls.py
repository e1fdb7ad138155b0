"""Refits on embeddings without the task's content, and each chosen head's role."""

import site_interp as si
from site_interp.cli import HeadOptions, run_script


def main(options: HeadOptions) -> int:
    tasks, run = options.load_tasks(), options.open_run()
    scores = si.studies.content_controls(run, tasks)
    roles = si.studies.head_content(run, tasks, options.search)
    return options.publish([si.viz.content_controls(scores, roles)], run.failures)


if __name__ == "__main__":
    run_script(HeadOptions, main, __doc__)
