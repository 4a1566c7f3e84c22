write_even_when_full()
if record ~= '' and not call('ZSCORE', schedule.due, id) then return end
local growth = #record - call('HSTRLEN', schedule.records, id)
if call('HINCRBY', schedule.sizes, schedule.tenant, whole(growth)) <= 0 then call('HDEL', schedule.sizes, schedule.tenant) end
if record == '' then
  call('HDEL', schedule.records, id)
  call('ZREM', schedule.due, id)
  if call('EXISTS', schedule.due) == 0 then call('SREM', schedule.lanes, schedule.lane) end
else
  call('HSET', schedule.records, id, record)
  call('ZADD', schedule.due, whole(now_ms() + delay_ms), id)
end
