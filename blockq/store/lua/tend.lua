-- An aggregator's upkeep, several times a second. Replies with the queue's format, the tokenizer's
-- digest, requests past their timeout, and requests that were trimmed off an inbox.
write_even_when_full()
local name, format, max_backlog, tokenizer = arg(), arg(), arg(), arg()
local now = now_ms()
local ALIVE_MS, SAMPLE_MS, SAMPLES, MOST = 4000, 2000, '300', '500'

call('HSETNX', K.meta, 'format', format)
local meta = call('HMGET', K.meta, 'format', 'tokenizer')
if tonumber(meta[1]) > tonumber(format) then return {meta[1], '', {}, {}} end
call('HSET', K.meta, 'max_backlog', max_backlog, 'tokenizer_in_use', tokenizer)
call('ZADD', K.aggregators, whole(now + ALIVE_MS), name)
reclaim()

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
  local change = call('LINDEX', K.prompt_changes, '0')
  if not change then break end
  local parts, needed = {string.match(change, '^(%S+) (%S+) (%S+) (%S+)')}, false
  for priority, inbox in ipairs(INBOX) do
    needed = needed or #call('XRANGE', inbox, '-', parts[priority], 'COUNT', '1') > 0
  end
  if needed then break end
  call('LPOP', K.prompt_changes)
  release_prompt(parts[4])
end

if now - tonumber(call('HGET', K.meta, 'sampled_at') or 0) >= SAMPLE_MS then
  call('HSET', K.meta, 'sampled_at', whole(now))
  local counters = call('HGETALL', K.stats)
  call('XADD', K.history, 'MAXLEN', SAMPLES, '*', 'backlog', whole(unfinished()), unpack(counters))
end

local lost = {}
if unfinished() == call('HLEN', K.records) and call('HLEN', K.arrivals) > 0 then
  lost = call('HRANDFIELD', K.arrivals, MOST)
end
local overdue = call('ZRANGEBYSCORE', K.deadlines, '-inf', whole(now), 'LIMIT', '0', MOST)
return {meta[1], meta[2] or '', overdue, lost}
