write_even_when_full()
if entry ~= '' and call('XDEL', K.webhooks, entry) == 0 then return end
call('HSETNX', schedule.records, id, record)
call('ZADD', schedule.due, 'NX', whole(now_ms() + delay_ms), id)
call('SADD', schedule.hosts, schedule.host)
