local ledger = call('HMGET', job.ledger, 'tenant', 'parts:' .. series)
if not ledger[1] or tonumber(ledger[2] or 0) ~= number then return end
call('HSET', job.staged, series .. '-' .. whole(number), part)
call('HINCRBY', job.ledger, 'parts:' .. series, 1)
call('HINCRBY', job.ledger, 'staged', #part)
call('HINCRBY', job.usage, 'staged:' .. ledger[1], #part)
call('ZADD', job.unmoved, 'NX', whole(now_ms()), job.id)
