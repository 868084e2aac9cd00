-- Adds entries that have a body and at most a key. This is the usual batch.
-- KEYS: streams
-- ARGV: the body's field, the key's field or '',
--       then for each stream: n, then n values: bodies, or bodies and keys in turn

local args, field, key_field, index = ARGV, ARGV[1], ARGV[2], 3
for _, stream in ipairs(KEYS) do require_stream(stream) end
for _, stream in ipairs(KEYS) do
  local first, last = index + 1, index + args[index]
  if key_field == '' then
    for i = first, last do call('XADD', stream, '*', field, args[i]) end
  else
    for i = first, last, 2 do call('XADD', stream, '*', field, args[i], key_field, args[i + 1]) end
  end
  index = last + 1
end
