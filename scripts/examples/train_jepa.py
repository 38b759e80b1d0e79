"""Continue JEPA training from a Brain-Harmony checkpoint, on scans or on made-up signals."""

import argparse

import numpy as np
from training_options import REFERENCE, REFERENCE_HEADS, make_parser, pick_samples, train

import brainharmony as bh
from brainharmony.training import Run, random_masks, train_jepa


def made_up_scans(regions: int, patch_size: int, windows: int = 5) -> list[tuple]:
    """Slow waves that all regions share, in noise. Every other scan ends a window early."""
    random = np.random.default_rng(0)
    time = np.arange(windows * patch_size) / patch_size
    mixing = random.normal(size=(regions, 3))
    scans = []
    for number in range(64):
        waves = np.sin(np.outer([1, 2, 3], time) + random.uniform(0, 2 * np.pi, (3, 1)))
        signal = mixing @ waves + 0.1 * random.normal(size=(regions, len(time)))
        filled = windows - number % 2
        valid = np.tile(np.arange(windows) < filled, regions)
        scans.append(((signal * (time < filled)).astype(np.float32), valid, patch_size))
    return scans


def read_scans(options: argparse.Namespace, regions: int | bh.Geometry) -> list[tuple]:
    if options.tr is None:
        raise bh.InputError("--scans needs --tr")
    scans = []
    for path in options.scans:
        scan = bh.read_scan(path, regions, rows=options.rows)
        try:
            scans.append(bh.pad_scan(bh.scale_scan(scan, options.scale), tr=options.tr, windows=options.windows))
        except bh.InputError as error:
            raise bh.InputError(f"{path}: {error}") from None
    return scans


def fit(options: argparse.Namespace, run: Run) -> tuple[bh.Jepa, dict]:
    tables, heads = [options.gradients, options.eigenmodes], options.heads
    if options.checkpoint is None:
        tables, heads = [REFERENCE / "gradients.csv", REFERENCE / "eigenmodes.csv"], REFERENCE_HEADS
    geometry = bh.read_geometry(*tables) if all(tables) else None
    checkpoint = options.checkpoint or REFERENCE / "harmonix_f.pth"
    model, variables = bh.load_jepa(checkpoint, geometry, heads, dtype=options.dtype, remat=options.remat)
    regions = geometry.regions if geometry else model.encoder.regions or options.regions
    if regions is None or (not geometry and options.regions not in (None, regions)):
        raise bh.InputError(f"{checkpoint}: " + (f"it is for {regions} regions" if regions else "it needs --regions"))
    if options.scans:
        scans = read_scans(options, geometry or regions)
    else:
        scans = made_up_scans(regions, model.encoder.patch_size)
    signals, valid, patch_sizes = map(np.stack, zip(*scans, strict=True))

    def batches(step: int) -> dict:
        picked = pick_samples(options, step, len(scans))
        masks = random_masks(np.random.default_rng([options.seed, step, 1]), len(picked), valid.shape[1])
        return {"signal": signals[picked], "valid": valid[picked], **masks}

    settings = {"patch_size": int(patch_sizes[0]), "learning_rate": options.learning_rate}
    return model, train_jepa(model, variables, batches, run, **settings)


if __name__ == "__main__":
    parser = make_parser(__doc__, learning_rate=1e-4)
    parser.add_argument("--gradients", help="the gradient table, for geometric positions")
    parser.add_argument("--eigenmodes", help="the eigenmode table, for geometric positions")
    parser.add_argument("--regions", type=int, help="the region count, where no table or checkpoint gives it")
    parser.add_argument("--scans", nargs="+", metavar="SCAN", help="tables of regions by time (default: made up)")
    parser.add_argument("--tr", type=float, metavar="SECONDS", help="the scans' repetition time")
    parser.add_argument("--scale", metavar="HOW", help="an .npz of medians and iqrs, zscore, robust or none")
    parser.add_argument("--windows", type=int, default=18, help="windows to pad scans to (default: %(default)s)")
    parser.add_argument("--rows", choices=["regions", "time"], help="what a square table's rows are")
    train(parser, fit)
