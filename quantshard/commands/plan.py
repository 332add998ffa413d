"""`quantshard plan`."""

import contextlib
import dataclasses
import json
import sys
from argparse import Namespace

from quantshard.commands import fail
from quantshard.planning import PlanError, report
from quantshard.planning.estimate import Cluster
from quantshard.planning.footprint import Quantization, measure


def main(options: Namespace) -> None:
    quantization = Quantization(*(getattr(options, field.name) for field in dataclasses.fields(Quantization)))
    cluster = Cluster(options.engine, options.gpus, options.gpus_per_node, options.gpu_memory)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            model = measure(options.model, quantization, options.trust_remote_code, options.eetq)
        plan = report.build(options.model, model, cluster)
    except PlanError as error:
        fail(str(error))
    print(json.dumps(plan, indent=2) if options.json else report.render(plan))
