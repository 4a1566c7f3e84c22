-- Deliver inbox entries to an aggregator, within a number and a size. An entry over the limit is
-- cut down to its id. Entries that a dead aggregator left come first, and so do the caller's own
-- when it holds none, as after a dropped reply.
write_even_when_full()
local SLICE = 16  -- at most. Entries have no known size before they are read, so slices start small
local entries, tails = {}, {}

local function deliver(priority, entry)
  local fields, size, largest, id = entry[2], 0, 2, {}
  for index = 2, #fields, 2 do
    size = size + #fields[index - 1] + #fields[index]
    if #fields[index] > #fields[largest] then largest = index end
    if fields[index - 1] == 'id' and #fields[index] < 1024 then id = {'id', fields[index]} end
  end
  local cut = size > entry_bytes + 64
  entries[#entries + 1] = {
    priority = priority, entry = entry[1], fields = cut and id or fields, size = size,
    cut = cut, largest_field = cut and string.sub(fields[largest - 1], 1, 64),
  }
  budget = budget - size
end

local function take_over(priority, inbox)
  for _, holder in ipairs(redis.pcall('XPENDING', inbox, GROUP)[4] or {}) do
    local name = holder[1]
    local dead = tonumber(call('ZSCORE', K.aggregators, name) or 0) < now_ms()
    if (name == consumer and holds_nothing) or (name ~= consumer and dead) then
      for _, pending in ipairs(call('XPENDING', inbox, GROUP, '-', '+', whole(wanted), name)) do
        if #entries >= wanted or budget <= 0 then return end
        local entry = call('XCLAIM', inbox, GROUP, consumer, '0', pending[1])[1]
        if entry and entry[2] then deliver(priority, entry) else leave_inbox({priority = priority, entry = pending[1]}) end
      end
    end
  end
end

local function read(priority, inbox, most)
  while #entries < most and budget > 0 do
    local slice = whole(math.min(SLICE, #entries + 1, most - #entries))
    local reply = redis.pcall('XREADGROUP', 'GROUP', GROUP, consumer, 'COUNT', slice, 'STREAMS', inbox, '>')
    if failed(reply) then
      call('XGROUP', 'CREATE', inbox, GROUP, '0', 'MKSTREAM')
    elseif reply and reply[1] then
      for _, entry in ipairs(reply[1][2]) do deliver(priority, entry) end
    else
      return
    end
  end
end

local filled = {}
for priority, inbox in ipairs(INBOX) do
  filled[priority] = call('XLEN', inbox) > 0
  take_over(priority, inbox)
end
-- Bulk gets a sixteenth first, so that a flood of the others cannot keep it out.
if filled[3] then read(3, INBOX[3], #entries + math.floor((wanted - #entries) / 16)) end
for priority, inbox in ipairs(INBOX) do
  if filled[priority] then read(priority, inbox, wanted) end
  -- With nothing to deliver, the aggregator blocks until an entry follows the last that is there.
  local last = #entries == 0 and filled[priority] and call('XREVRANGE', inbox, '+', '-', 'COUNT', '1')[1]
  tails[priority] = last and last[1] or '0-0'
end
local states = write_list(partitions, function(keys)
  local idle = call('ZCARD', keys.lanes) == 0 and call('ZCOUNT', keys.loads, '0', '0') > 0
  return {worker_is_idle = idle, tokenizer = call('HGET', keys.meta, 'tokenizer')}
end)
return {
  entries = entries, tails = tails, more = #entries >= wanted or budget <= 0,
  partitions = states, models = entries[1] and call('HGETALL', K.models),
}
