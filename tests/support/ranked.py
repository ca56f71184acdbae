"""For torchrun: two steps of each setup in a file, leaving a checkpoint, and the second's gradient and weights."""

import sys
from pathlib import Path

import orjson
import safetensors.numpy
from safetensors.torch import save_file

from russet.trainer.checkpoints import Checkpoints, Manifest
from russet.trainer.ranks import process_group
from russet.trainer.text.building import PolicySetup, build_policy
from russet.trainer.text.master_weights import MasterWeights
from tests.support.learners import batch, step


def train(learner, folder):
    learner.smoke_step(4, 12)
    step(learner, batch(0))
    learner.top_logprobs([1, 2, 3], 2, 2)
    gradient, update = step(learner, batch(1))
    Checkpoints(folder / "checkpoints").save(Manifest(), learner.save)
    safetensors.numpy.save_file(dict(learner.plane()), folder / "plane")
    (folder / "figures").write_bytes(orjson.dumps([gradient, update, learner.score(batch(2)[0]).tolist()]))


if __name__ == "__main__":
    real_step = MasterWeights.step

    def watched_step(self, rate):
        save_file({name: master.grad for name, master in self.values.items()}, folder / f"gradient-{ranks.rank}")
        real_step(self, rate)

    MasterWeights.step = watched_step
    with process_group() as ranks:
        for number, folder in enumerate(map(Path, sys.argv[1:]), 2):
            setup = PolicySetup.model_validate_json((folder / "setup").read_bytes())
            if ranks.rank:
                ranks.follow(lambda setup: build_policy(PolicySetup.model_validate(setup), ranks))
            else:
                train(build_policy(ranks.broadcast(setup), ranks), folder)
                if number < len(sys.argv):
                    ranks.broadcast(None)
