"""Reading Caffe's and SINGA's files. An importer only translates: to a job, and to singax's weights."""
