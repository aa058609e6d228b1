"""`harden` from scratch, with its defaults."""

import feint
from benchmarks.common.measurement import time_call
from benchmarks.common.scoring import to_percent
from benchmarks.common.training import add_training_arguments, load_inputs, score_model
from feint.evaluation.audit.universal_search import DEFAULT_RESTARTS, DEFAULT_STEPS, UniversalSearch
from feint.threat_models import Linf


def add_arguments(parser):
    parser.add_argument("against", choices=["per-image", "universal", "certified"])
    add_training_arguments(parser)
    parser.add_argument("--time-budget", type=float)
    parser.add_argument("--universal-count", type=int, help="test images for the universal attack")
    parser.add_argument("--restarts", type=int, default=DEFAULT_RESTARTS, help="of that attack")
    parser.add_argument("--steps", type=int, default=DEFAULT_STEPS, help="of that attack")


def run_suite(options):
    net, train, test = load_inputs(options)
    arguments = {"eps": options.eps, "seed": options.seed}
    length = {"epochs": options.epochs, "time_budget": options.time_budget}
    timing = time_call(feint.harden, net, train, against=options.against, **length, **arguments)
    model, values = timing.output, score_model(timing.output, test, options, "feint")
    if options.against == "certified":
        values["Certified accuracy (%)"] = to_percent(feint.certify(model, test, eps=options.eps).certified)
    elif options.against == "universal":
        search = UniversalSearch(
            test[: options.universal_count],
            10,
            options.eps,
            Linf(),
            options.seed,
            True,
            options.restarts,
            options.steps,
        )
        score = search.find_strongest(model).scores
        values["Clean accuracy on the scored images (%)"] = 100 * score.clean_accuracy
        values["Worst universal accuracy (%)"] = 100 * min(score.accuracy)
    yield timing.build_row(f"{options.model}, against={options.against!r}", "feint", values)
