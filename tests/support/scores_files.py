"""A small scores file with a known cause, for the tests of the text, the page and the tidy table."""

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

import fitlight
from fitlight.core.schema import Feature, Schema
from tests.support.helpers import make_fixed_generator

MARKUP_ID = "</script><img src=x onerror=document.title='ran'>$a$"
SERIES_IDS = ["still", "007", MARKUP_ID, "=1+1"]


def write_lactate_scores(path, method=fitlight.FIT, lag=0, why=True, series_ids=SERIES_IDS):
    """Write the scores of four series to `path`, and return it.

    The risk is sigmoid(scaled lactate), `lag` hours later. In the second series lactate rises from 2.1 to 5.4 at hour
    3. The random seed is set, so that a module-scoped fixture can call this.
    """
    torch.manual_seed(0)
    raw = torch.tensor([80, 2.1]).repeat(4, 6, 1)
    raw[1, 3:, 1] = 5.4
    raw[2, 2:, 1] = 1.0
    raw[3, 4:, 1] = 2.5
    x = (raw - torch.tensor([80, 3.1])) / 1.5
    measured = torch.ones(4, 6, 2).bool()
    measured[:, 1, 0] = False
    model = fitlight.Window(lambda window: window[:, 0, 1], 1 + lag)
    if method is fitlight.DeltaSHAP:
        reference = fitlight.Background(x, measured="all")
    else:
        reference = make_fixed_generator([[0, -2 / 3]], torch.zeros(1, 0, 2), [[1, 0.05]])
    schema = Schema((Feature("<b>hr/$", "bpm"), Feature("lactate", "mmol/L")), ("died",), time_unit="hour")
    samples = [
        {"values": x[row], "measured": measured[row], "ids": series_id, "raw": raw[row]}
        for row, series_id in enumerate(series_ids)
    ]
    trainer = pl.Trainer(
        accelerator="cpu", callbacks=[fitlight.ScoresWriter(path)], logger=False, enable_progress_bar=False
    )
    module = fitlight.ExplainModule(method(model, reference, task="binary", output="logits"), schema, why)
    trainer.predict(module, DataLoader(samples, 3), return_predictions=False)
    return str(path)
