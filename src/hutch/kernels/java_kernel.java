// Runs a code context's cells in the image's own JShell, from Java 11. `guest/sessions/kernel.py` has the protocol.
//
// A JVM can change neither its variables nor its folder. So variables are system properties too, and `cwd` is refused.
import java.io.*;
import java.nio.charset.StandardCharsets;
import java.util.*;
import java.util.stream.Collectors;
import jdk.jshell.*;

class Kernel {
  static final int TEXT_CHARACTERS = 65536;
  static final JShell shell = JShell.builder().executionEngine("local").build();
  static PrintStream results;
  static volatile boolean interrupted;

  static String fromHex(String word) {
    byte[] bytes = new byte[word.length() / 2];
    for (int n = 0; n < bytes.length; n++) bytes[n] = (byte) Integer.parseInt(word, 2 * n + 1, 2 * n + 3, 16);
    return new String(bytes, StandardCharsets.UTF_8);
  }

  static String quoted(String text) {
    StringBuilder out = new StringBuilder("\"");
    for (char each : text.substring(0, Math.min(text.length(), TEXT_CHARACTERS)).toCharArray()) {
      out.append(each < ' ' || each == '"' || each == '\\' ? String.format("\\u%04x", (int) each) : each);
    }
    return out + "\"";
  }

  static int fail(String name, String value, String trace) {
    results.printf("{\"error\":{\"name\":%s,\"value\":%s,\"traceback\":%s}}%n", quoted(name), quoted(value), quoted(trace));
    return 1;
  }

  static int fail(JShellException error) {
    String name = error instanceof EvalException ? ((EvalException) error).getExceptionClassName() : "UnresolvedReference";
    String value = Objects.toString(error.getMessage(), "");
    String frames = Arrays.stream(error.getStackTrace()).map(frame -> "\n\tat " + frame).collect(Collectors.joining());
    return fail(name, value, name + ": " + value + frames);
  }

  static int run(String code) {
    String value = null;
    while (!code.isBlank()) {
      SourceCodeAnalysis.CompletionInfo next = shell.sourceCodeAnalysis().analyzeCompletion(code);
      if (next.completeness() == SourceCodeAnalysis.Completeness.EMPTY) break;
      boolean whole = next.completeness().isComplete();
      for (SnippetEvent event : shell.eval(whole ? next.source() : code)) {
        if (event.causeSnippet() != null) continue;
        if (event.exception() != null) return fail(event.exception());
        Snippet snippet = event.snippet();
        if (event.status() == Snippet.Status.REJECTED) {
          String said = shell.diagnostics(snippet).map(each -> each.getMessage(null)).collect(Collectors.joining("\n"));
          return fail("CompilationError", said, snippet.source().strip() + "\n" + said);
        }
        boolean shows = snippet.kind() == Snippet.Kind.EXPRESSION || snippet.subKind() == Snippet.SubKind.TEMP_VAR_EXPRESSION_SUBKIND;
        value = shows ? event.value() : null;
      }
      if (interrupted) return fail("Interrupted", "The cell was interrupted.", "");
      code = whole ? next.remaining() : "";
    }
    String main = "true".equals(System.getenv("E2B_SANDBOX")) ? ",\"e2b/main\":true" : "";
    if (value != null) results.printf("{\"result\":{\"text/plain\":%s%s}}%n", quoted(value), main);
    return 0;
  }

  static void onInterrupt(Runnable action) throws ReflectiveOperationException {
    // By reflection, since the compiler would warn of this class on the first cell's stderr.
    Class<?> signal = Class.forName("sun.misc.Signal"), handler = Class.forName("sun.misc.SignalHandler");
    Object proxy = java.lang.reflect.Proxy.newProxyInstance(null, new Class<?>[] {handler}, (self, method, given) -> {
      action.run();
      return null;
    });
    signal.getMethod("handle", signal, handler).invoke(null, signal.getConstructor(String.class).newInstance("INT"), proxy);
  }

  public static void main(String[] arguments) throws Exception {
    BufferedReader orders = new BufferedReader(new FileReader("/dev/fd/3"));
    PrintStream reports = new PrintStream(new FileOutputStream("/dev/fd/4"), true);
    results = new PrintStream(new FileOutputStream("/dev/fd/5"), true, StandardCharsets.UTF_8);
    onInterrupt(() -> {
      interrupted = true;
      shell.stop();
    });
    System.getenv().forEach(System.getProperties()::putIfAbsent);
    for (String name : "io math util util.concurrent util.function util.regex util.stream".split(" ")) {
      shell.eval("import java." + name + ".*;");
    }
    for (String line; (line = orders.readLine()) != null; ) {
      String[] words = Arrays.stream(line.split(" ")).map(Kernel::fromHex).toArray(String[]::new);
      Map<String, Object> before = new HashMap<>();
      for (int n = 2; n < words.length; n += 3) {
        Object earlier = System.setProperty(words[n + 1], words[n + 2]);
        if (words[n].equals("own")) before.put(words[n + 1], earlier);
      }
      interrupted = false;
      reports.println("begun");
      boolean stays = words[1].isEmpty() || new File(words[1]).getCanonicalFile().equals(new File("").getCanonicalFile());
      int code = stays ? run(words[0]) : fail("InvalidFolder", "A Java context stays in the folder that it started in.", "");
      before.forEach((name, value) -> System.getProperties().compute(name, (key, now) -> value));
      System.out.flush();
      System.err.flush();
      reports.println(code);
    }
    System.exit(0);
  }
}
