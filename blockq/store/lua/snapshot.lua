-- One consistent view of a queue, for blockq.monitor. It writes nothing, so it works on a full
-- server, and it looks at a bounded number of lanes and blocks, whatever the backlog.
local MOST, BLOCKS_OPENED, PAYLOAD_BYTES = number(), 64, 262144

local function some_of(hash)
  if call('HLEN', hash) <= MOST then return call('HGETALL', hash) end
  return call('HSCAN', hash, '0', 'COUNT', whole(MOST))[2]
end

-- The oldest requests of a priority are in the first block of a lane, or in a block that has left
-- its lane. Each candidate is a block's name, and its lane if more blocks may follow it there.
local candidates = {{}, {}, {}}
local function add_next_in_lane(lane, after)
  local member = call('ZRANGEBYLEX', K.lanes, '(' .. lane .. '\t' .. after, '(' .. lane .. '\n', 'LIMIT', '0', '1')[1]
  if member then candidates[tonumber(string.sub(lane, 1, 1))][string.sub(member, #lane + 2)] = lane end
end
local function add_block(name)
  local priority = string.match(call('HGET', K.blocks, name) or '', '^%d+ %d+ %d+ %d+ (%d)')
  if priority then candidates[tonumber(priority)][name] = '' end
end

local lanes, held = some_of(K.backlog), some_of(K.holders)
for index = 1, #lanes, 2 do add_next_in_lane(lanes[index], '') end
for index = 1, #held, 2 do add_block(held[index]) end
for _, name in ipairs(call('ZRANGE', K.suspects, '0', whole(MOST))) do add_block(name) end

local function unfinished_payloads(name)
  local payloads, size = {}, 0
  for id in string.gmatch(call('HGET', K.blocks, name) or '', '\n([^\n]+)') do
    local _, home = record(id)
    if home == name then
      payloads[#payloads + 1] = call('HGET', K.requests, id) or ''
      size = size + #payloads[#payloads]
      if size > PAYLOAD_BYTES then break end
    end
  end
  return payloads
end

-- A block whose requests were all cancelled stays in its lane until a worker comes to it.
local function oldest_payloads(priority)
  for _ = 1, BLOCKS_OPENED do
    local first, number_of_first
    for name in pairs(candidates[priority]) do
      if not first or tonumber(name) < number_of_first then first, number_of_first = name, tonumber(name) end
    end
    if not first then break end
    local payloads, lane = unfinished_payloads(first), candidates[priority][first]
    if #payloads > 0 then return payloads end
    candidates[priority][first] = nil
    if lane ~= '' then add_next_in_lane(lane, first) end
  end
  return {}
end

local priorities = {}
for priority, inbox in ipairs(INBOX) do
  local head = call('XRANGE', inbox, '-', '+', 'COUNT', '1')[1]
  priorities[priority] = {call('XLEN', inbox), head and head[1] or '', oldest_payloads(priority)}
end

return {
  whole(now_ms()), priorities, lanes, call('HGETALL', K.stats),
  call('HMGET', K.meta, 'format', 'model', 'max_backlog'),
  {call('HLEN', K.records), call('ZCARD', K.lanes) + call('ZCARD', K.suspects), call('HLEN', K.holders), call('HLEN', K.dead)},
}
