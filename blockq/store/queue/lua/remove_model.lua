if own_sealed() > 0 then return 'backlog' end
if live(K.workers) > 0 and not even_if_served then return 'workers' end
call('HDEL', K.models, PARTITION)
call('DEL', K.tokenizer, K.history, K.recent, K.warm, K.offers)
call('HDEL', K.meta, 'tokenizer')
