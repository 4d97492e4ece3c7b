"""Jobs whose machines come and go. No machine is special: all that they share is in one place.

agent.py       runs this machine's ranks, round after round
rendezvous.py  waits for a round to begin, and says what it waits for
attempt.py     one round, as this machine sees it
member.py      the thread that keeps this machine's part of the shared state up to date
state.py       that state, and the rules by which it changes
peers.py       which machines are alive, and which this one can reach
place.py       where the state is kept: folder.py or etcd.py
"""
