"""Scoring embedded queries against an embedded gallery."""

import json
import sys
from pathlib import Path

import numpy as np

from hvdtrain import InputError
from hvdtrain.files import figures, outputs
from hvdtrain.workloads.reid import album, embeddings, excluders, lists, picture, ranking
from hvdtrain.workloads.reid.album import Album
from hvdtrain.workloads.reid.lists import ImageList
from hvdtrain.workloads.reid.settings import METRICS, EvaluateSettings

FORMAT = 1

_PRINTED_RANKS = (1, 2, 5, 10)


def evaluate(settings: EvaluateSettings) -> None:
    _check_outputs(settings)
    queries, gallery = lists.read(settings.query_dataset), lists.read(settings.gallery_dataset)
    asked, offered = (
        embeddings.read(settings.query_embeddings, queries),
        embeddings.read(settings.gallery_embeddings, gallery),
    )
    if asked.vectors.shape[1] != offered.vectors.shape[1]:
        raise InputError(
            f"the queries have {asked.vectors.shape[1]} dimensions, and the gallery {offered.vectors.shape[1]}; "
            "embed both with one network"
        )
    metric = settings.metric or (asked.metric if asked.metric in METRICS else "euclidean")
    distances = ranking.distances(asked.vectors, offered.vectors, str(metric), settings.batch_size)
    labels = excluders.numbered(queries.identities, gallery.identities)
    excluded = excluders.excluder(settings.excluder, queries, gallery)
    answers = list(ranking.answers(distances, labels, excluded, trapezoid=settings.use_market_ap))
    _report_unanswerable(queries, gallery, answers)
    precisions = [answer.average_precision for answer in answers]
    cmc = np.bincount([answer.first_match for answer in answers], minlength=len(gallery)).cumsum() / len(queries)
    tops = " | ".join(f"top-{rank}: {cmc[min(rank, len(cmc)) - 1]:.2%}" for rank in _PRINTED_RANKS)
    print(f"mAP: {np.mean(precisions):.2%} | {tops}", flush=True)
    if settings.filename:
        results = {"format": FORMAT, "mAP": np.mean(precisions), "CMC": cmc.tolist(), "aps": precisions}
        with outputs.writing(settings.filename, "--filename") as partial:
            partial.write_text(json.dumps(results) + "\n")
    if settings.plot:
        albums = _albums(settings.image_root, (queries, asked.image_root), (gallery, offered.image_root))
        with figures.drawing(settings.plot, "--plot") as figure:
            picture.draw(figure, cmc, answers, albums)


def _check_outputs(settings: EvaluateSettings) -> None:
    inputs = [settings.query_dataset, settings.query_embeddings, settings.gallery_dataset, settings.gallery_embeddings]
    if settings.filename:
        outputs.require_apart(settings.filename, inputs, "--filename")
    if settings.plot:
        figures.require_format(settings.plot)
        outputs.require_apart(settings.plot, [*inputs, settings.filename or inputs[0]], "--plot")


def _report_unanswerable(queries: ImageList, gallery: ImageList, answers: list[ranking.Answer]) -> None:
    if not answers:
        raise InputError(
            f"no query has a match in {gallery.source}, whose identities are like {gallery.identities[-1]!r} where the "
            f"queries' are like {queries.identities[-1]!r}; check the lists and --excluder"
        )
    if unanswered := sorted(set(range(len(queries))) - {answer.query for answer in answers}):
        _warn(
            f"{len(unanswered):,} of the {len(queries):,} queries have no match in the gallery, the first on line "
            f"{queries.lines[unanswered[0]]} of {queries.source}; they are left out of mAP, and are misses in the CMC"
        )


def _albums(root: Path | None, *sides: tuple[ImageList, Path | None]) -> tuple[Album, Album] | None:
    queries, gallery = (
        Album(listed, used) if not root and used and used.exists() else album.find(listed, root)
        for listed, used in sides
    )
    if root or (queries.has(0) and gallery.has(0)):
        return queries, gallery
    _warn("the images were not found, so the picture has only the curve; give --image-root")
    return None


def _warn(message: str) -> None:
    print(f"hvdtrain: warning: {message}", file=sys.stderr)
