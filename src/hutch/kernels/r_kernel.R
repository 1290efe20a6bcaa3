# Runs a code context's cells in the image's own R, with no package. `guest/sessions/kernel.py` has the protocol.
local(envir = new.env(parent = baseenv()), {
  orders <- file("/dev/fd/3", "r", raw = TRUE)
  reports <- file("/dev/fd/4", "w", raw = TRUE)
  results <- file("/dev/fd/5", "w", raw = TRUE)
  plots <- tempfile()
  room <- 0

  tell <- function(to, line) {
    writeLines(line, to, useBytes = TRUE)
    flush(to)
  }

  from_hex <- function(word) {
    at <- seq_len(nchar(word) %/% 2) * 2
    text <- if (length(at)) rawToChar(as.raw(strtoi(substring(word, at, at + 1), 16L))) else ""
    Encoding(text) <- "UTF-8"
    text
  }

  quoted <- function(lines) {
    text <- substr(iconv(paste(enc2utf8(lines), collapse = "\n"), "UTF-8", "UTF-8", "?"), 1, 65536)
    for (code in c(92, 34, 1:31)) text <- gsub(intToUtf8(code), sprintf("\\u%04x", code), text, fixed = TRUE)
    paste0('"', text, '"')
  }

  show <- function(forms) {
    line <- paste0('{"result":{', forms, "}}")
    if ((size <- nchar(line, "bytes") + 1) > room) {
      return(message("[hutch: a result of ", size, " bytes was left out: a cell's are limited to 8 MiB]"))
    }
    room <<- room - size
    tell(results, line)
  }

  fail <- function(name, condition) {
    text <- quoted(conditionMessage(condition))
    tell(results, sprintf('{"error":{"name":"%s","value":%s,"traceback":%s}}', name, text, text))
    1
  }

  # R flushes after every word, so what an expression prints is passed on when it has ended.
  printed_by <- function(action, then) {
    sink(held <- rawConnection(raw(), "w"))
    on.exit({
      sink()
      text <- rawToChar(rawConnectionValue(held))
      close(held)
      if (nzchar(text)) then(text)
    })
    action
  }

  run <- function(code) {
    main <- if (Sys.getenv("E2B_SANDBOX") == "true") ',"e2b/main":true' else ""
    expressions <- parse(text = code, keep.source = FALSE, encoding = "UTF-8")
    for (number in seq_along(expressions)) {
      outcome <- printed_by(withVisible(eval(expressions[[number]], globalenv())), cat)
      if (outcome$visible) {
        printed_by(eval(quote(print(x)), list(x = outcome$value), globalenv()), function(text) {
          show(paste0('"text/plain":', quoted(sub("\n$", "", text)), if (number == length(expressions)) main))
        })
      }
    }
    0
  }

  show_plots <- function() {
    for (device in own_devices[own_devices %in% grDevices::dev.list()]) grDevices::dev.off(device)
    own_devices <<- integer()
    for (path in list.files(plots, full.names = TRUE)) {
      show(paste0('"image/png":"', paste(system2("base64", shQuote(path), stdout = TRUE), collapse = ""), '"'))
      unlink(path)
    }
  }

  own_devices <- integer()
  options(warn = 1, device = function(...) {
    dir.create(plots, showWarnings = FALSE)
    grDevices::png(file.path(plots, paste0(length(own_devices), "-%03d.png")), 840, 840, res = 120)
    own_devices <<- c(own_devices, grDevices::dev.cur())
  })

  set_variables <- function(names, values) {
    for (n in seq_along(names)) {
      if (is.na(values[n])) Sys.unsetenv(names[n]) else do.call(Sys.setenv, `names<-`(list(values[n]), names[n]))
    }
  }

  suspendInterrupts(while (length(line <- readLines(orders, 1))) {
    words <- vapply(strsplit(line, " ", fixed = TRUE)[[1]], from_hex, "", USE.NAMES = FALSE)
    variables <- matrix(words[-(1:2)], nrow = 3)
    own <- variables[1, ] == "own"
    set_variables(variables[2, !own], variables[3, !own])
    before <- vapply(variables[2, own], Sys.getenv, "", unset = NA)
    set_variables(variables[2, own], variables[3, own])
    room <- 8 * 1024 * 1024
    tryCatch(allowInterrupts(Sys.sleep(0)), interrupt = identity) # One that came too late for the last cell.
    code <- tryCatch(
      allowInterrupts({
        tell(reports, "begun")
        if (nzchar(words[2])) setwd(words[2])
        run(words[1])
      }),
      error = function(condition) fail("ERROR", condition),
      interrupt = function(condition) fail("Interrupted", simpleError("The cell was interrupted."))
    )
    try(show_plots())
    set_variables(variables[2, own], before)
    tell(reports, as.character(code))
  })
})
