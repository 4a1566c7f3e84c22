if call('HEXISTS', keys.records, id .. ':heading') == 0 then return false end
call('HDEL', keys.records, id .. ':outcome', id .. ':paused', id .. ':cancelled')
call('HSET', keys.records, id .. ':progress', progress, id .. ':seen', whole(now_ms()))
call('ZREM', keys.expiries, id)
call('ZADD', keys.open, '+inf', id)
return true
