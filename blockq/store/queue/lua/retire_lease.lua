write_even_when_full()
if call('HGET', offers, lease.id) ~= offer then return end
call('HDEL', offers, lease.id)
call('DEL', lease.holder)
call('ZREM', lease.ends, lease.id)
local first_end = call('ZRANGE', lease.ends, 0, 0, 'WITHSCORES')[2]
if first_end then call('ZADD', tenants, first_end, lease.tenant) else call('ZREM', tenants, lease.tenant) end
