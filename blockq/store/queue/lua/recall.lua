write_even_when_full()
local gone, dropped, elsewhere = {}, {}, {}

local function is_wanted(priority)
  for _, each in ipairs(priorities) do
    if each == priority then return true end
  end
end

for _, id in ipairs(ids) do
  local record = load_record(id)
  if not record then
    local arrival = load_arrival(id)
    if arrival and is_wanted(arrival.priority) then
      leave_inbox(arrival)
      call('HDEL', K.arrivals, id)
    end
  elseif record.partition ~= PARTITION then
    elsewhere[#elsewhere + 1] = record.partition
  elseif is_wanted((split_lane(record.lane))) then
    local held = call('HEXISTS', K.holders, record.block) == 1
    if held and running_too then dropped[#dropped + 1] = id end
    if running_too or not held then
      unseal(id, record)
      call('DEL', OUT[id])  -- pieces, which have no expiry before the result
    end
  end
  if not known(id) then
    drop_callers(id)
    discharge(id)
    gone[#gone + 1] = id
  end
end
if dropped[1] then signal('drop', table.concat(dropped, '\n')) end
return {ended = gone, elsewhere = elsewhere}
