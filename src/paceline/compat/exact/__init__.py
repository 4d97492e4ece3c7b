"""`install(exact=True)`: an Accelerate script whose result does not depend on the process count.

`reading` deals whole batches and pads nothing, `draws` seeds by a batch's position, `steps` makes a
short step a true mean, and `buffers` and `schedules` leave those as one process would.
"""
