"""Data sets that are known by name, and folders of IDX files."""

import os
import re
from pathlib import Path

import numpy as np

from gradloom.cli.answers import Answers, answer
from gradloom.cli.flags import DataFlags, EvaluateFlags, PredictFlags, TrainFlags
from gradloom.cli.kinds.kind import Kind
from gradloom.cli.output import tell
from gradloom.data.arrays.idx import find_parts, read_part
from gradloom.data.arrays.idx_split import everything, held_out_part
from gradloom.data.arrays.named import SOURCES, named_part
from gradloom.data.images.files import has_pictures
from gradloom.errors import DataError
from gradloom.nn import Module
from gradloom.recipes.evaluation import Evaluation, score_classifier
from gradloom.recipes.idx import encoded, idx_job, label_remarks
from gradloom.recipes.job import Job
from gradloom.recipes.networks import IMAGE_NETWORKS
from gradloom.recipes.saved import image_preprocessing, taking_images

_IDX_NAME = re.compile(r"(idx\d?|ubyte)(\.gz)?$", re.IGNORECASE)


class Idx(Kind):
    name = "a set of IDX images"

    def recognises(self, flags: DataFlags, model: Module | None) -> bool:
        """A name wins over a path of the same spelling, which is reached as ./mnist."""
        data = flags.data
        if data in SOURCES:
            return True
        if os.path.isdir(data):
            names = [x.name.lower() for x in Path(data).glob("[!.]*") if _IDX_NAME.search(x.name)]
            has_images = any("image" in name for name in names)
            return has_images or (bool(names) and not has_pictures(Path(data)))
        if data.lower().endswith(("ubyte", "ubyte.gz")):
            raise DataError(f"{data} is one IDX file. Name the folder of the images and labels.")
        return False

    def job(self, flags: TrainFlags) -> Job:
        saved = self.saved_model(flags, list(IMAGE_NETWORKS))
        return idx_job(flags.data, flags.model, saved, flags.overrides)

    def evaluation(self, flags: EvaluateFlags, model: Module) -> Evaluation:
        model = taking_images(model)
        part = everything(flags.data) if flags.all else held_out_part(flags.data)
        preprocessing = image_preprocessing(model, flags.model, flags.data, part[0].shape[1:])
        subject = flags.describe_part(f"{len(part[0]):,} images", is_held_out=not flags.all)
        tell(*label_remarks(preprocessing, flags.data))
        examples = encoded(part, preprocessing, flags.model, flags.data)
        return score_classifier(subject, model, examples, preprocessing.labels, **flags.running)

    def answers(self, flags: PredictFlags, model: Module) -> Answers:
        if flags.data in SOURCES:
            name, (images, _) = "test", named_part(flags.data, "test")
        else:
            files = find_parts(Path(flags.data))
            name = "test" if "test" in files else "train"
            images, _ = read_part(*files[name])
        if model.preprocessing is not None:
            image_preprocessing(model, flags.model, flags.data, images.shape[1:])
        tell(f"Predicting for the {len(images):,} images of the {name} part of {flags.data}.")
        return answer(taking_images(model), images, flags, {"row": np.arange(len(images))})
