for _, id in ipairs(ids) do
  if finished(id) then
    call('DEL', OUT[id])
    discharge(id)
  end
end
