write_even_when_full()
if record == '' then
  call('HDEL', schedule.records, id)
  call('ZREM', schedule.due, id)
  if call('EXISTS', schedule.due) == 0 then call('SREM', schedule.hosts, schedule.host) end
elseif call('ZSCORE', schedule.due, id) then
  call('HSET', schedule.records, id, record)
  call('ZADD', schedule.due, whole(now_ms() + delay_ms), id)
end
