from functools import partial

from blockq.worker.publisher import Publisher

PublisherAside = partial(Publisher, offload=True)
