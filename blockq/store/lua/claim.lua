-- Give a worker blocks for the room that it has at each priority. Within a priority, the tenant
-- who has been given the fewest tokens goes next.
write_even_when_full()
local claim, lease_ms, identity, holding = arg(), number(), arg(), arg()
local worker, claimed = worker_of(claim), {}
local ALONE_TRIES = SUSPECT_TRIES + 1
local MOST = 256  -- blocks looked at in one call, so that Redis stays responsive

local function take(name)
  local block = load_block(name)
  if not block then return end
  local payloads = {}
  for index, id in ipairs(block.ids) do payloads[index] = call('HGET', K.requests, id) or '' end
  call('HSET', K.holders, name, claim)
  local standing = block.tries > ALONE_TRIES and 'dead' or block.tries == ALONE_TRIES and 'alone'
    or block.tries == SUSPECT_TRIES and 'suspect' or 'ordinary'
  claimed[#claimed + 1] = {name, block.lane, standing, tonumber(block.size), math.ceil(block.tokens), block.ids, payloads}
  return block
end

-- A worker runs one suspect at a time, beside ordinary work. If it dies then too, that suspect's
-- last try is on a worker that holds nothing else. Replies whether ordinary work may follow.
local function take_suspect()
  local head = call('ZRANGE', K.suspects, '0', '0', 'WITHSCORES')
  if not head[1] then return true end
  local tries = -tonumber(head[2])
  if tries == ALONE_TRIES and holding ~= 'nothing' then return false end
  if tries == SUSPECT_TRIES and holding == 'suspect' then return true end
  call('ZREM', K.suspects, head[1])
  return not take(head[1]) or tries ~= ALONE_TRIES
end

local function head_of(lane)
  return call('ZRANGEBYLEX', K.lanes, '[' .. lane .. '\t', '(' .. lane .. '\n', 'LIMIT', '0', '1')[1]
end

local function take_ordinary(priority, requests, tokens)
  for _ = 1, MOST do
    local tenant = call('ZRANGE', SHARES[priority], '0', '0')[1]
    if not tenant or requests <= 0 or tokens <= 0 then return end
    local lane = priority .. tenant
    local member = head_of(lane)
    if member then
      call('ZREM', K.lanes, member)
      local block = take(string.sub(member, #lane + 2))
      if block then
        requests, tokens = requests - #block.ids, tokens - block.tokens
        call('ZINCRBY', SHARES[priority], whole(block.cost), tenant)
      end
    end
    if not head_of(lane) then call('ZREM', SHARES[priority], tenant) end
  end
end

local waiting = {0, 0, 0, 0}  -- at each priority, and then among the suspects
local meta = call('HMGET', K.meta, 'identity', 'flushed_at')
if meta[1] == identity then
  local open = take_suspect()
  for priority = 1, 3 do
    if open then
      take_ordinary(priority, number(), number())
      waiting[priority] = call('ZCARD', SHARES[priority])
    end
  end
  waiting[4] = call('ZCARD', K.suspects)
  if #claimed > 0 then
    renew_lease(worker, lease_ms)
    call('ZINCRBY', K.loads, whole(#claimed), worker)
  end
end
return {claimed, waiting, whole(now_us()), meta[2] or '0'}
