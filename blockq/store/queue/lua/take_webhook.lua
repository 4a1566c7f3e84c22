write_even_when_full()
local now = now_ms()
while true do
  local id = call('ZRANGEBYSCORE', schedule.due, '-inf', whole(now), 'LIMIT', 0, 1)[1]
  if not id then return end
  local record = call('HGET', schedule.records, id)
  if record then
    call('ZADD', schedule.due, whole(now + lease_ms), id)
    return record
  end
  call('ZREM', schedule.due, id)  -- a server that evicts keys has lost the record
end
