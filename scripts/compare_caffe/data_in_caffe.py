"""Caffe's side of data.py: makes databases with Caffe's tools, and saves each net's first batches."""

import os
import subprocess
import sys
from pathlib import Path

import caffe
import leveldb
import numpy as np

folder, batches = sys.argv[1], int(sys.argv[2])
os.chdir(folder)
tools = str(Path(sys.executable).parent)

for name, flags in [("lmdb", []), ("leveldb", ["--backend=leveldb"]), ("png", ["--encoded"])]:
    subprocess.check_call([tools + "/convert_imageset", *flags, "same/", "same.txt", name])
subprocess.check_call([tools + "/convert_imageset", "--gray", "same/", "same.txt", "grey"])
subprocess.check_call([tools + "/compute_image_mean", "lmdb", "mean.binaryproto"])

# Several levels of tables and a log, with keys that were written again or deleted.
random, database = np.random.RandomState(0), leveldb.LevelDB("worn", write_buffer_size=65536)
for turn in range(12000):
    key = b"%06d" % random.randint(900)
    values = random.randint(turn % 255 + 1, size=(2, 20, 20)).astype(np.uint8)
    if turn % 7:
        database.Put(key, caffe.io.array_to_datum(values, turn).SerializeToString())
    else:
        database.Delete(key)
# This build of Caffe lacks Snappy, so it reads a copy that is all still in the uncompressed log.
copy = leveldb.LevelDB("worn-copy", write_buffer_size=2**26)
for key, value in database.RangeIter():
    copy.Put(key, value)
del database, copy

for path in Path().glob("*.prototxt"):
    Path("net.txt").write_text(path.read_text().replace('"worn"', '"worn-copy"'))
    net = caffe.Net("net.txt", caffe.TEST)
    read = [{k: v.copy() for k, v in net.forward().items()} for _ in range(batches)]
    np.savez(str(path) + ".npz", **{k: np.stack([one[k] for one in read]) for k in read[0]})
    del net
