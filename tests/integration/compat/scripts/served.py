"""Run a script after `paceline.compat.install()`. Usage: served.py SCRIPT ARGS..."""

import runpy
import sys

import paceline.compat

paceline.compat.install()
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
