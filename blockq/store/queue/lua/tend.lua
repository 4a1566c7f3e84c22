write_even_when_full()
local now = now_ms()
local ALIVE_MS, SAMPLE_MS, MOST = 4000, 2000, '500'

local reply = {format = queue_format(format)}
if reply.format > format then return reply end
call('ZADD', K.aggregators, whole(now + ALIVE_MS), name)

-- Removing a consumer drops its entries, so an aggregator is forgotten only once they are taken.
for _, gone in ipairs(call('ZRANGEBYSCORE', K.aggregators, '-inf', whole(now))) do
  local holds = false
  for _, inbox in ipairs(INBOX) do
    if redis.pcall('XPENDING', inbox, GROUP, '-', '+', '1', gone)[1] then
      holds = true
    else
      redis.pcall('XGROUP', 'DELCONSUMER', inbox, GROUP, gone)
    end
  end
  if not holds then call('ZREM', K.aggregators, gone) end
end

while true do
  local text = call('LINDEX', K.prompt_changes, '0')
  if not text then break end
  local change, needed = read_change(text), false
  for priority, inbox in ipairs(INBOX) do
    needed = needed or #call('XRANGE', inbox, '-', change.ends[priority], 'COUNT', '1') > 0
  end
  if needed then break end
  call('LPOP', K.prompt_changes)
  release_prompt(change.digest)
end

end_due_charges(now)

-- All partitions are sampled at once, so that their samples can be added up.
reply.sample_is_due = now - tonumber(call('HGET', K.meta, 'sampled_at') or 0) >= SAMPLE_MS
if reply.sample_is_due then call('HSET', K.meta, 'sampled_at', whole(now)) end

if unsealed() == 0 and call('HLEN', K.arrivals) > 0 then reply.lost = call('HRANDFIELD', K.arrivals, MOST) end
reply.models = call('HGETALL', K.models)
return reply
