write_even_when_full()
if entry ~= '' and call('XDEL', K.webhooks, entry) == 0 then return end
if call('HSETNX', schedule.records, id, record) == 1 then call('HINCRBY', schedule.sizes, schedule.tenant, #record) end
call('ZADD', schedule.due, 'NX', whole(now_ms() + delay_ms), id)
call('SADD', schedule.lanes, schedule.lane)
