"""Which of many tests stand out from noise, and which heads stand out by keeping a role."""

import numpy as np
import pandas as pd
import scipy  # which imports its slow `stats` only at first use

from site_interp.data.heads import head_name

_NEARLY_ALL = 0.8


def beyond_noise(p: pd.Series) -> pd.Series:
    """Return which p-values are significant at a false discovery rate of 5%.

    A NaN is not significant, and does not count as a test.
    """
    tested = p.dropna().astype(float)
    adjusted = pd.Series(scipy.stats.false_discovery_control(tested), tested.index)
    return adjusted.reindex(p.index) < 0.05


def common_roles(roles: pd.DataFrame) -> pd.DataFrame:
    """Find the heads that nearly all tasks, or the tasks of one kind, need or spare.

    `roles` is the table that `head_roles` returns. The result has these columns:

    - `name`, `layer` and `head` say which head it is, and `role` is `needed` or `spared`.
    - `among` is `all` if at least 80% of the tasks give the head that role. It names a kind of
      task if over half of that kind's tasks do so, and more of them than of the other tasks. That
      is judged by Fisher's exact test, at a false discovery rate of 5%.
    - `share` is the share of those tasks that give the head the role.
    - `others` is that share among the other tasks, and `p` is the test's p-value. Both are NaN
      where `among` is `all`.
    """
    rows = []
    for role in ("needed", "spared"):
        for (layer, head), tasks in roles.groupby(["layer", "head"]):
            labels = head_name(layer, head), layer, head, role
            has_role = tasks["role"] == role
            rows.append((*labels, "all", has_role.mean(), np.nan, np.nan))
            for kind in tasks["kind"].unique():
                own = has_role[tasks["kind"] == kind]
                rest = has_role[tasks["kind"] != kind]
                if len(rest):
                    p = scipy.stats.hypergeom.sf(
                        own.sum() - 1, len(tasks), has_role.sum(), len(own)
                    )
                    rows.append((*labels, kind, own.mean(), rest.mean(), p))
    columns = ["name", "layer", "head", "role", "among", "share", "others", "p"]
    frame = pd.DataFrame(rows, columns=columns)
    everywhere = frame["p"].isna() & (frame["share"] >= _NEARLY_ALL)
    in_one_kind = beyond_noise(frame["p"]) & (frame["share"] > 0.5)
    common = frame[everywhere | in_one_kind]
    return common.sort_values(["role", "among", "share"], ascending=[True, True, False])
