"""`paceline verify`: run a script's first updates on two numbers of processes, and compare them.

`runs` starts the script. In its processes, `probes` write `records` of what it does. `comparison`
finds where two runs part, and `causes` says why.
"""
