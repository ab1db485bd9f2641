"""An agent on LangGraph: pip install langgraph langchain-openai"""

import langsmith
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.errors import GraphRecursionError
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from parcels import INSTRUCTION, city_of, truck_of

TOOLS = [tool(truck_of, parse_docstring=True), tool(city_of, parse_docstring=True)]


def solve(question: str, base_url: str, api_key: str, model: str) -> str:
    llm = ChatOpenAI(base_url=base_url, api_key=api_key, model=model, temperature=0, max_tokens=48).bind_tools(TOOLS)
    graph = StateGraph(MessagesState)
    graph.add_node("model", lambda state: {"messages": llm.invoke(state["messages"])})
    graph.add_node("tools", ToolNode(TOOLS))
    graph.add_edge(START, "model")
    graph.add_conditional_edges("model", tools_condition)
    graph.add_edge("tools", "model")
    messages = [("system", INSTRUCTION), ("user", question)]
    try:
        with langsmith.tracing_context(enabled=False):
            return graph.compile().invoke({"messages": messages}, {"recursion_limit": 6})["messages"][-1].content
    except GraphRecursionError:
        return ""
