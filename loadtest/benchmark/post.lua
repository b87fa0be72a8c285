-- Posts the files in round-robin order. The arguments are the content type, then the files.
local requests, file_index = {}, 0

function init(arguments)
  wrk.headers["Content-Type"] = arguments[1]
  for index = 2, #arguments do
    local file = assert(io.open(arguments[index], "rb"))
    requests[index - 1] = wrk.format("POST", nil, nil, file:read("*a"))
    file:close()
  end
end

function request()
  file_index = file_index % #requests + 1
  return requests[file_index]
end

function done(summary, latency)
  local errors = summary.errors
  local lost = errors.connect + errors.read + errors.write + errors.timeout
  print(summary.requests, errors.status, lost, summary.duration, latency:percentile(50), latency:percentile(99))
end
