"""How each of Caffe's computing layers is written with ours. Importing a family registers it."""

from singax.importers.caffe.rules import learned, measures, rearranging, values, windows
from singax.importers.caffe.rules.rule import RULES, Rule

__all__ = ["RULES", "Rule", "learned", "measures", "rearranging", "values", "windows"]
