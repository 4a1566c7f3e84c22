-- What each tenant has in Redis, so that none can fill it and have the others refused.
--
-- `charges`: id -> the bytes that it has, a guess at those still to come, and its tenant. It also
-- has each tenant's two sums, under names that start with a tab, as no id does.
-- `charge_ends`: ids by the time when their charges end, or are looked at again.
local STORED, COMING = '\ts', '\tc'
local RECHECK_MS, KEY_BYTES = 60000, 512
-- Anything smaller is charged this much or nothing, at odds that make the sum right.
local UNIT = 65536
-- A tenant may have four times what is still free: alone, four fifths. A megabyte is never too much.
local SHARE, LITTLE = 4, 1048576

local balances = {}
local function balance(account)
  balances[account] = balances[account] or tonumber(call('HGET', K.charges, account) or 0)
  return balances[account]
end
local function book(account, bytes)
  balances[account] = call('HINCRBY', K.charges, account, whole(bytes))
  if balances[account] <= 0 then call('HDEL', K.charges, account) end
end

-- Few ids have a charge, so a script that asks about many reads once which they are.
local MANY_ASKED, FEW_CHARGED = 16, 256
local asked, charged_ids = 0, nil

-- Returns the tenant who was charged, if one was.
local function discharge(id)
  asked = asked + 1
  if asked == MANY_ASKED and call('HLEN', K.charges) <= FEW_CHARGED then charged_ids = set_of(call('HKEYS', K.charges)) end
  if charged_ids and not charged_ids[id] then return end
  local stored, coming, tenant = string.match(call('HGET', K.charges, id) or '', '^(%d+) (%d+) (.*)$')
  if not tenant then return end
  book(STORED .. tenant, 0 - stored)
  book(COMING .. tenant, 0 - coming)
  call('HDEL', K.charges, id)
  call('ZREM', K.charge_ends, id)
  return tenant
end

-- A tenant's small ones add up, from a point that the first id chooses. Who passes a unit pays it.
local unpaid = {}

local function charge(id, tenant, stored, coming, lasting_ms)
  local bytes = stored + coming
  if bytes < UNIT then
    local sum = bytes + (unpaid[tenant] or tonumber(string.sub(redis.sha1hex(id), 1, 4), 16))
    unpaid[tenant] = sum % UNIT
    if sum < UNIT then return end
    stored, coming = math.floor(stored * UNIT / bytes), math.floor(coming * UNIT / bytes)
  end
  discharge(id)
  if charged_ids then charged_ids[id] = true end
  call('HSET', K.charges, id, whole(stored) .. ' ' .. whole(coming) .. ' ' .. tenant)
  call('ZADD', K.charge_ends, whole(now_ms() + (lasting_ms or RECHECK_MS)), id)
  book(STORED .. tenant, stored)
  book(COMING .. tenant, coming)
end

-- In the place of its request's charge. One that was never sealed has no lane.
local function charge_result(id, ending, lane)
  local tenant = discharge(id) or lane and tenant_of(lane)
  if not tenant then return end
  local bytes, pieces, fields = KEY_BYTES, call('XLEN', OUT[id]) - 1, ending.fields
  for index = 1, #fields do bytes = bytes + #fields[index] end
  charge(id, tenant, pieces > 0 and 2 * bytes + 40 * pieces or bytes, 0, ending.ttl_ms)
end

local function end_due_charges(now)
  for _, id in ipairs(call('ZRANGEBYSCORE', K.charge_ends, '-inf', whole(now), 'LIMIT', '0', '2000')) do
    if call('HEXISTS', K.records, id) == 1 or call('HEXISTS', K.arrivals, id) == 1 then
      call('ZADD', K.charge_ends, whole(now + RECHECK_MS), id)
    elseif not discharge(id) then
      call('ZREM', K.charge_ends, id)
    end
  end
end

local memory
local function is_over_share(tenant)
  local coming, stored = balance(COMING .. tenant), balance(STORED .. tenant)
  if coming + stored < LITTLE then return false end
  if not memory then
    local info = redis.pcall('INFO', 'memory')  -- which a user may not be allowed to run
    local function figure(name) return type(info) == 'string' and tonumber(string.match(info, '\n' .. name .. ':(%d+)')) or 0 end
    memory = {most = figure('maxmemory'), used = figure('used_memory') - figure('mem_not_counted_for_evict')}
  end
  if memory.used >= memory.most then return false end  -- it has no limit, or refuses everybody itself
  -- Its owner may have deleted a result, and nothing tells of that.
  return coming + math.min(stored, memory.used) > SHARE * (memory.most - memory.used - coming)
end

-- Whether `room` more requests, which may be fewer than none, leave a place for one of this tenant.
-- Past a large --max-backlog there is a hundredth more, for those who have little to do with it.
local function has_place(tenant, room, max_backlog)
  local spare = max_backlog / 100
  return room > 0 or (spare >= 100 and room + spare > 0 and balance(COMING .. tenant) < LITTLE)
end
