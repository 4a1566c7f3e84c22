write_even_when_full()
local ended, held, elsewhere = {}, {}, {}

-- Returns whether nobody else waits for the request.
local function leave(id, caller)
  local waiting = load_callers(id)
  if not waiting then return false end
  waiting[caller] = nil
  if next(waiting) then save_callers(id, waiting) end
  return not next(waiting)
end

local function end_request(ending, record, fingerprint, hint)
  local id = ending.id
  if not record then
    local arrival = load_arrival(id) or (hint and in_inbox(hint) and not finished(id) and hint)
    if arrival and not (only_lost and in_inbox(arrival)) then
      leave_inbox(arrival)
      call('HDEL', K.arrivals, id)
      write_result(id, arrival.fingerprint, ending)
      ended[#ended + 1] = id
    end
  elseif not only_lost then
    finish(record, fingerprint, ending)
    if call('HEXISTS', K.holders, record.block) == 1 then held[#held + 1] = id end
    ended[#ended + 1] = id
  end
end

for index, ending in ipairs(endings) do
  local caller, record, fingerprint = callers[index] or '', load_record(ending.id)
  if record and record.partition ~= PARTITION then
    elsewhere[#elsewhere + 1] = record.partition
  elseif caller == '' or leave(ending.id, caller) then
    end_request(ending, record, fingerprint, hints[index])
  end
end
-- One signal for them all: the stream keeps only the last few hundred.
if held[1] then signal('drop', table.concat(held, '\n')) end
return {ended = ended, elsewhere = elsewhere}
